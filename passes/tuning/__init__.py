PASSES = []

"""The onnxruntime backend, and what is known of that runtime's habits."""

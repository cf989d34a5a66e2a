"""The command line: options in, summaries and reports out."""

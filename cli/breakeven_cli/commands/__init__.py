"""One module per subcommand, each with a `run` function whose signature is its flags."""

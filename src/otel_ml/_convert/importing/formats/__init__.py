"""The kinds of log that can be imported. `registry` lists them."""

"""The places that a journal is sent to. `registry` lists them."""

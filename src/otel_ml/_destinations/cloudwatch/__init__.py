"""`cloudwatch://`, and the bill and dashboard for what it publishes."""

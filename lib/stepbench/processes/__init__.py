"""The fork server, workers and ranks, and the calls that are sent to them."""

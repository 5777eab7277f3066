"""The broker: clients on one side, workers on the other, and the scheduler between them."""

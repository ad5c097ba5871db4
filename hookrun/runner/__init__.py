"""One pass of a model over the data. `job` takes all of a command's passes to one finished file."""

"""The named rates of the cost models, a record for each kernel family, and the means to fit them to another GPU."""

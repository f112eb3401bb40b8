"""Random effects: their declaration, their structure in a dataset, and their integral."""

"""The only code that touches the internals of Dynamo and Inductor."""

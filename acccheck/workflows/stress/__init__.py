"""Runs a dumped kernel on other values and other shapes, to map where it is wrong."""

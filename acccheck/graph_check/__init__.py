"""The check of a whole graph against eager, and the blame on a stage and pass of the compiler."""

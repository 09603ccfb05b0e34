"""`acccheck run --against-eager`: compares a program with its own eager run.

A fault of Dynamo is in the very graph that the other checks take for the truth, and a user's
function cannot safely run twice in one process. So the program runs several times. Each run writes
a digest of every call of a compiled function, and the digests are compared afterwards.

`inquiry` chooses the runs. `sandbox` and `inputs` make each start alike and leave nothing behind.
In a run's processes, `recording` writes what `state`, `digests` and `probes` find, and `comparing`
judges that.
"""

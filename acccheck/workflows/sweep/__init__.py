"""`acccheck sweep`: a matrix of ops, dtypes and layouts, checked on this torch and device."""

"""Checks code whose wrapper is C++: graphs under `cpp_wrapper`, and AOTInductor packages.

Such a wrapper cannot call us. So we compile a twin with the Python wrapper, check its kernels, and
prove that the shipped ones have the same text. What is shipped stays as it would be without us.
"""

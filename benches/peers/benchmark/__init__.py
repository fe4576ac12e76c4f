"""Times wgtensor beside its peers, the libraries that a user might pick instead.

A *case* is an op or a model at given sizes, and a *job* is a case with its input files.
A *way* is one variant of a job in a library, such as a memory layout. Each library runs
in a *worker* process, and this package drives the workers in *turns*, one at a time. A
*part* is a group of cases with its own tables and targets.
"""

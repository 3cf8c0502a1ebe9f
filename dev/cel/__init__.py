"""The guard's rules in CEL, which `make generate` writes into the chart.

CEL has no functions and no local names. So a Python function stands in for the first, and
`[x].exists(name, ...)` for the second. Tests on the real API server hold it all to `webhook/guard/`.
"""

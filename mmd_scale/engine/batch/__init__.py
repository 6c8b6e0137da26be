"""Many small data sets of one length, fitted together with no Python for each.

``laws`` lists the models that can be, ``solving`` finds their bandwidths and minima, ``errors``
their covariance, and ``screens`` the sets that might deserve a note. Any set in doubt is left to
the general engine. A single small fit takes its bandwidth, nodes and start from here, as a batch
of one, so that both ways give one answer.
"""

"""The fit of a black box, in three steps.

``evolving`` finds the right valley from anywhere. ``stepping`` follows it by Gauss-Newton steps,
and lays a plane through the simulations at the end. ``exploring`` runs both, and hands the plane to
the general engine as a model like any other. ``calls`` spends the budget.
"""

"""The fit of a black-box simulator, in three steps.

``evolving`` searches globally for the right valley of the loss. ``stepping`` follows it by
Gauss-Newton steps, and at the end fits the simulations' mean features as linear in theta.
``exploring`` runs both, and hands that linearisation to the general engine as a model like any
other. ``calls`` runs the simulator and counts the calls against the budget.
"""

"""The fit of a black-box simulator, which can only be called.

Rows are compared by their mean features: the kernel's embedding, projected onto some landmarks.

``evolving`` searches the whole range for the right valley of the loss. ``stepping`` follows it by
Gauss-Newton steps, each from one of the ``rounds`` of calls that measure the mean features' slopes.
``exploring`` runs both, and hands the last round's linearisation to the general engine as a model
like any other. ``calls`` runs the simulator and counts the calls against the budget.

A constant here that gives no derivation is a rule of thumb, and has none. What those achieve
together is measured on the simulators of ``benchmarks/black_boxes.py``.
"""

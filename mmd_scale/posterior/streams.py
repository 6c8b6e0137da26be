"""The numbers that, beside the user's seed, start each of a posterior's streams of randomness.

They are arbitrary, and need only differ. A change of one changes the draws that a seed gives.
"""

CHAINS = 0xC4
EFFECTS = 0xEF
NEW_RESPONSES = 0x99
PRIOR = 0x9B
#: Trial draws: those by which rows may rejoin, and those at which a surrogate is checked.
REJOINING, SURROGATE_CHECK = 0x60, 0x5A
#: The tuning of each sampler.
METROPOLIS, HAMILTONIAN, VARIATIONAL = 0xAD, 0x4A, 0x71

"""From an estimate to draws from the posterior."""

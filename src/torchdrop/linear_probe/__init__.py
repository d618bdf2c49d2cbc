"""A linear probe: a linear head that is fitted on the features of a frozen model."""

"""scikit-learn estimators around ``fit``, and ``load`` for any run folder."""

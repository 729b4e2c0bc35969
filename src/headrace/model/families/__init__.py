"""One file for each family of models. `registry` finds them, and `common` has what they share."""

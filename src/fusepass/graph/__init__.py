"""What all patterns share: the shadow trace, index labels and queries, legality, overlap choice and rewrite."""

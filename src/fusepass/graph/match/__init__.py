"""What a pattern may ask of the trace: index labels, queries and proofs. Also the `Fusion` that it gives back."""

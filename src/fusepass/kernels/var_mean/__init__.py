"""The variance and the mean over any axes of a strided tensor, in one pass.

    mean = Σ x / n,    var = Σ (x − mean)² / max(0, n − correction)

x is read as vectors along its contiguous axis, whether that is kept or reduced. All kept axes form one flat index and
all reduced axes another, so no layout needs a copy. Each lane keeps its own mean and sum of squared distances
(Welford), and lanes and splits are merged by M = Σ Mi + Σ ni · (meani − mean)². Raw second moments are never
subtracted, and nothing is atomic, so every run has the same bits.
"""

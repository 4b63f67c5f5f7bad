"""Caches the frozen vision encoder's features, which sampling and training share."""

from collections import OrderedDict
from collections.abc import Callable

import mlx.core as mx

from pmetal.models.vision import FEATURE_CACHE_BYTES
from pmetal.records import ImageSource


class FeatureCache:
    def __init__(
        self, encode: Callable[[ImageSource], mx.array], limit_bytes: int = FEATURE_CACHE_BYTES
    ) -> None:
        self._encode, self.limit_bytes = encode, limit_bytes
        self._features: OrderedDict[ImageSource, mx.array] = OrderedDict()
        self.nbytes = 0

    def __getitem__(self, source: ImageSource) -> mx.array:
        if source not in self._features:
            self._features[source] = self._encode(source)
            mx.eval(self._features[source])
            self.nbytes += self._features[source].nbytes
        self._features.move_to_end(source)
        features = self._features[source]
        while self.nbytes > self.limit_bytes:
            self.nbytes -= self._features.popitem(last=False)[1].nbytes
        return features

"""Caches the frozen vision encoder's features, which sampling and training share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import mlx.core as mx

from pmetal.models.vision import FEATURE_CACHE_BYTES
from pmetal.records import ImageSource, image_key


class FeatureCache:
    def __init__(
        self, encode: Callable[[ImageSource], mx.array], limit_bytes: int = FEATURE_CACHE_BYTES
    ) -> None:
        self._encode, self.limit_bytes = encode, limit_bytes
        self._features: OrderedDict[Hashable, mx.array] = OrderedDict()
        self.nbytes = 0

    def __getitem__(self, source: ImageSource) -> mx.array:
        if (key := image_key(source)) not in self._features:
            self._features[key] = self._encode(source)
            mx.eval(self._features[key])
            self.nbytes += self._features[key].nbytes
        self._features.move_to_end(key)
        features = self._features[key]
        while self.nbytes > self.limit_bytes:
            self.nbytes -= self._features.popitem(last=False)[1].nbytes
        return features

"""Dense optical flow between a video's successive frames."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mev_wan.extras import require

SIDE = 112  # every frame is squeezed into this square, so no shape is too small for OpenCV


class Step(NamedTuple):
    flow: NDArray[np.float32]  # [SIDE,SIDE,2], in widths rightwards and heights downwards
    change: NDArray[np.float32]  # [SIDE,SIDE], in grey levels


class Flow:
    """Call it with each RGB frame in turn. The first gives None."""

    def __init__(self) -> None:
        self._cv2 = cv2 = require("cv2", "annotate")
        self._estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        self._before: NDArray[np.uint8] | None = None

    def __call__(self, frame: NDArray[np.uint8]) -> Step | None:
        cv2, before = self._cv2, self._before
        grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        self._before = after = cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
        if before is None:
            return None
        return Step(self._estimator.calc(before, after, None) / SIDE, cv2.absdiff(before, after).astype(np.float32))

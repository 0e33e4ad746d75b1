"""An event adapter's settings, weights and exports, and the style LoRAs that go beside it."""

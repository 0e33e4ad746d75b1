"""All that lies between two causal convolutions of Wan's VAE, in one pass over memory."""

from mev_kernels.vae.op import HISTORY, Unsummed, between_convolutions

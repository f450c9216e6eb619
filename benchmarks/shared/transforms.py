"""Transforms of image batches with shape (N, C, H, W) and values in [0, 1]."""

import torch
import torch.nn.functional as F


def resize_images(images, size):
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def add_noise(images, sigma, seed=0):
    """Add Gaussian noise, and rescale each image to [0, 1]. This is equation 7 of Martin and Elster."""
    images = images + sigma * torch.randn(images.shape, generator=torch.Generator().manual_seed(seed))
    images = images - images.amin((1, 2, 3), keepdim=True)
    return images / images.amax((1, 2, 3), keepdim=True)


def blur_images(images, kernel_size):
    """Apply a box filter of odd `kernel_size`."""
    return F.avg_pool2d(images, kernel_size, 1, kernel_size // 2, count_include_pad=False)


def invert_green_channel(images):
    return torch.stack([images[:, 0], 1 - images[:, 1], images[:, 2]], 1)

"""Converting the `explainer` option to an `Explainer`: a name, a Captum class or a user's callable.

Captum is never imported.
"""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.attribution.differentiable_inputs import DifferentiableInputs
from lightning_noisegrad.attribution.explainers import BUILT_IN_EXPLAINERS, Explainer, ExplainerInput
from lightning_noisegrad.attribution.gradcam import compute_gradcam
from lightning_noisegrad.data.spatial_ops import resize_maps
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.model.spatial_layers import SpatialLayer
from lightning_noisegrad.torch_internals import tree_map_only

_OCCLUSION_WINDOWS_PER_AXIS = 8
_MAX_COLOR_CHANNELS = 4  # an axis of at most this size is occluded as a whole


class Captum:
    """A Captum attribution class, with the arguments for its constructor and its `attribute` method.

    By default `baselines` are zeros, occlusion windows are an eighth of each side, and `layer` (a module of
    the model, or its name) is the one that "gradcam" uses. Attributions of a layer are resized to the input.
    """

    def __init__(self, method: type, layer: nn.Module | str | None = None, **arguments: Any) -> None:
        self.method = method
        self.layer = layer
        self.arguments = arguments
        self.__name__ = method.__name__
        require(
            "attribution_method" not in inspect.signature(method).parameters,
            f"{self.__name__} wraps another attribution method. Pass that method as `explainer=`, and "
            "`input_sigma=` for input noise.",
        )

    def compute_attributions(
        self, differentiable: DifferentiableInputs, request: ExplainerInput
    ) -> Sequence[Tensor]:
        """Run the Captum method, and return one attribution for each feature of `request`."""

        def compute_class_scores(*tensors: Tensor) -> Tensor:
            *features, rows = tensors  # `rows` is Captum's `additional_forward_args`
            return request.compute_class_scores(features, rows)

        wrapper = _ModelWrapper(differentiable.runner.model, compute_class_scores)
        constructor_parameters = inspect.signature(self.method).parameters
        options = {name: value for name, value in self.arguments.items() if name in constructor_parameters}
        layer = self._resolve_layer(differentiable) if "layer" in constructor_parameters else None
        interception: AbstractContextManager = nullcontext()
        if isinstance(layer, SpatialLayer):
            # Captum expects channels in dimension 1, so it hooks an identity that gets the output that way.
            options["layer"] = nn.Identity()
            interception = layer.intercept_output(wrapper.model, options["layer"])
        elif layer:
            options["layer"] = layer

        features = tuple(feature.detach().contiguous().requires_grad_() for feature in request.features)
        try:
            with interception:
                attribute = self.method(wrapper, **options).attribute
                arguments = self._build_arguments(attribute, options, request, len(differentiable.inputs))
                result = attribute(features, **arguments)
        except (TypeError, AssertionError) as error:
            raise SetupError(f"{self.__name__} does not take these inputs or arguments: {error}") from error

        maps = result if isinstance(result, tuple) else (result,)
        is_layer_map = isinstance(layer, SpatialLayer) and maps[0].shape[2:] == layer.grid
        if is_layer_map and maps[0].shape != features[0].shape:
            return differentiable.spatial_layout.expand_layer_map(maps[0], request.features)
        require(
            len(maps) == len(features),
            f"{self.__name__} returned {len(maps)} attributions for {len(features)} input tensors. Use a "
            "method that attributes to the inputs.",
        )
        return list(map(_resize_attribution, maps, features))

    def _resolve_layer(self, differentiable: DifferentiableInputs) -> SpatialLayer | nn.Module:
        """Return `self.layer` in the replica, as a `SpatialLayer` if its output has a known layout."""
        if self.layer is None:
            return _require_default_layer(differentiable, self.__name__)
        runner = differentiable.runner
        if isinstance(self.layer, str):
            module = runner.model.get_submodule(self.layer)
        else:
            module = runner.replica.get_copy(self.layer)
        if not self.arguments.get("attribute_to_layer_input"):
            for layer in differentiable.spatial_layers:
                if runner.model.get_submodule(layer.name) is module:
                    return layer
        return module

    def _build_arguments(
        self,
        attribute: Callable[..., Any],
        constructor_names: Collection[str],
        request: ExplainerInput,
        input_count: int,
    ) -> dict[str, Any]:
        """Return the keyword arguments of `attribute` for the rows of `request`.

        A tensor argument with one row for each of the user's `input_count` inputs is indexed to those rows.
        """

        def select_request_rows(argument: Tensor) -> Tensor:
            # The baselines of the SHAP methods are a distribution, whatever their length.
            is_per_input = argument.ndim > 1 and len(argument) == input_count and "Shap" not in self.__name__
            return argument.to(request.input_rows.device)[request.input_rows] if is_per_input else argument

        arguments = self._build_default_arguments(attribute, request.features)
        if "target" in inspect.signature(attribute).parameters:
            arguments["target"] = request.target
        rows = torch.arange(len(request.target), device=request.target.device)
        arguments["additional_forward_args"] = (rows,)
        user_arguments = {name: x for name, x in self.arguments.items() if name not in constructor_names}
        return arguments | tree_map_only(Tensor, select_request_rows, user_arguments)

    def _build_default_arguments(
        self, attribute: Callable[..., Any], features: tuple[Tensor, ...]
    ) -> dict[str, Any]:
        """Return values for the required parameters of `attribute` that the user has not set."""
        parameters = inspect.signature(attribute).parameters
        required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        missing = required - self.arguments.keys()
        defaults: dict[str, Any] = {}
        if "baselines" in missing:
            defaults["baselines"] = tuple(feature.new_zeros(2, *feature.shape[1:]) for feature in features)
        if "sliding_window_shapes" in missing:
            windows = tuple(_compute_occlusion_window(feature) for feature in features)
            defaults["sliding_window_shapes"] = windows
            defaults["strides"] = windows
        return defaults


def check_explainer(explainer: Any) -> None:
    """Raise `SetupError` unless `explainer` is a built-in name, a `Captum` or a callable."""
    if isinstance(explainer, str):
        names = [*BUILT_IN_EXPLAINERS, "gradcam"]
        require(explainer in names, f"Unknown explainer {explainer!r}. The built-in ones are {names}.")
    require(
        isinstance(explainer, str | Captum) or callable(explainer),
        "`explainer` must be a name, a Captum class (not an instance), `Captum(cls, **arguments)`, or a "
        f"callable from `(model, inputs, target)` to attributions, not a {type(explainer).__name__}.",
    )


def resolve_explainer(explainer: Any, differentiable: DifferentiableInputs, with_gradcam: bool) -> Explainer:
    """Return the `Explainer` for the option `explainer`.

    With `with_gradcam` and a model that has a spatial layer, the result gives the saliency and then Grad-CAM.
    """
    runner = differentiable.runner
    if explainer == "gradcam" or (with_gradcam and differentiable.default_layer):
        layer = _require_default_layer(differentiable, "'gradcam'")
        return partial(compute_gradcam, runner.model, layer, differentiable.spatial_layout, with_gradcam)
    if isinstance(explainer, str):
        return BUILT_IN_EXPLAINERS[explainer]
    if isinstance(explainer, type) and hasattr(explainer, "attribute"):
        explainer = Captum(explainer)
    if isinstance(explainer, Captum):
        return partial(explainer.compute_attributions, differentiable)
    return partial(_call_user_explainer, runner.replica.get_copy(explainer), runner.model)


def _call_user_explainer(
    function: Callable[..., Any], model: nn.Module, request: ExplainerInput
) -> list[Tensor]:
    """Call `function(model, inputs, target)`, and return one attribution for each feature of `request`."""
    wrapper = _ModelWrapper(model, lambda *features: request.compute_class_scores(features, None))
    features = tuple(feature.detach().clone().requires_grad_() for feature in request.features)
    result = function(wrapper, features[0] if len(features) == 1 else features, request.target)
    maps = result if isinstance(result, tuple | list) else [result]
    require(
        len(maps) == len(features),
        f"The explainer returned {len(maps)} attributions for {len(features)} input tensors. It must return "
        "one attribution for each input tensor.",
    )
    return [
        _resize_attribution(torch.as_tensor(attribution).to(feature), feature)
        for attribution, feature in zip(maps, features, strict=True)
    ]


class _ModelWrapper(nn.Module):
    """Wraps `compute_class_scores` as a module, with `model` as a child for methods that hook its layers."""

    def __init__(self, model: nn.Module, compute_class_scores: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model
        self._compute_class_scores = compute_class_scores
        self.training = False

    def forward(self, *tensors: Tensor) -> Tensor:
        """Return the class scores under the current noisy weights, shaped (rows, classes)."""
        return self._compute_class_scores(*tensors)


def _require_default_layer(differentiable: DifferentiableInputs, explainer_name: str) -> SpatialLayer:
    layer = differentiable.default_layer
    if layer is None:
        input_shape = tuple(differentiable.inputs.main_tensor.shape[1:])
        raise SetupError(
            f"No layer of {type(differentiable.runner.model).__name__} has a spatial output for input "
            f"shape {input_shape}, and {explainer_name} requires one. Use `explainer='saliency'`."
        )
    return layer


def _compute_occlusion_window(feature: Tensor) -> tuple[int, ...]:
    window = []
    for size in feature.shape[1:]:
        is_channel_axis = size <= _MAX_COLOR_CHANNELS and feature.ndim > 2
        window.append(size if is_channel_axis else math.ceil(size / _OCCLUSION_WINDOWS_PER_AXIS))
    return tuple(window)


def _resize_attribution(attribution: Tensor, feature: Tensor) -> Tensor:
    """Return `attribution` in the shape of `feature`. If the shapes differ, its channels are summed."""
    if attribution.shape == feature.shape:
        return attribution
    require(
        attribution.ndim == feature.ndim > 2 and len(attribution) == len(feature),
        f"The explainer returned shape {tuple(attribution.shape)} for inputs of shape "
        f"{tuple(feature.shape)}.",
    )
    return resize_maps(attribution.sum(1, keepdim=True), feature.shape[2:]).expand(feature.shape)

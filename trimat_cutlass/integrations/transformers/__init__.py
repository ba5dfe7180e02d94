"""Hugging Face transformers: after `register()`, models take `attn_implementation="trimat"`."""

try:
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._attention import attention
    from ._mask import make_mask
    from ._models import check_models_that_ask_for_trimat
except ImportError as error:
    raise ImportError(
        "attn_implementation='trimat' needs transformers 5.17 or newer: pip install 'transformers>=5.17'"
    ) from error

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="trimat"` known to transformers. Calling it again does no harm.

    Returns: None.
    Raises: nothing itself. A model whose attention cannot be honoured raises `ValueError` when built or run.
    Example:
        >>> register()
        >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
        >>> model = transformers.AutoModel.from_config(config, attn_implementation="trimat")
    """
    AttentionInterface.register("trimat", attention)
    AttentionMaskInterface.register("trimat", make_mask)
    check_models_that_ask_for_trimat()

"""Models and adapters as files on disk."""

from pymlxc.common.exports import publish as _publish
from pymlxc.packs.adapter_ops import (
    convert_lora_adapter as convert_lora_adapter,
    merge_lora_adapters as merge_lora_adapters,
)
from pymlxc.packs.adapters.files import (
    LoRAAdapterInfo as LoRAAdapterInfo,
    inspect_lora_adapter as inspect_lora_adapter,
)
from pymlxc.packs.base_model import adapter_base as adapter_base
from pymlxc.packs.chat_template import format_gemma_prompt as format_gemma_prompt
from pymlxc.packs.compare import (
    CompareOptions as CompareOptions,
    CompareResult as CompareResult,
    CompareStatus as CompareStatus,
    TensorDelta as TensorDelta,
    compare_packs as compare_packs,
)
from pymlxc.packs.fuse import (
    FuseLoRAOptions as FuseLoRAOptions,
    FuseLoRAResult as FuseLoRAResult,
    LoRAFuseProvenance as LoRAFuseProvenance,
    fuse_lora_into_model_pack as fuse_lora_into_model_pack,
)
from pymlxc.packs.gguf.export import (
    GGUF_QUANTIZE_F16 as GGUF_QUANTIZE_F16,
    GGUF_QUANTIZE_Q4_0 as GGUF_QUANTIZE_Q4_0,
    GGUF_QUANTIZE_Q4_K_M as GGUF_QUANTIZE_Q4_K_M,
    GGUF_QUANTIZE_Q8_0 as GGUF_QUANTIZE_Q8_0,
    GGUFQuantizeFormat as GGUFQuantizeFormat,
    QuantizeGGUFOptions as QuantizeGGUFOptions,
    QuantizeGGUFResult as QuantizeGGUFResult,
    quantize_model_pack_to_gguf as quantize_model_pack_to_gguf,
)
from pymlxc.packs.gguf_info import GGUFInfo as GGUFInfo, read_gguf_info as read_gguf_info
from pymlxc.packs.gguf_types import (
    GGUFTensorInfo as GGUFTensorInfo,
    GGUFValidationIssue as GGUFValidationIssue,
)
from pymlxc.packs.merge import merge_model_packs as merge_model_packs
from pymlxc.packs.merge_types import (
    MODEL_MERGE_DARE as MODEL_MERGE_DARE,
    MODEL_MERGE_LINEAR as MODEL_MERGE_LINEAR,
    MODEL_MERGE_SLERP as MODEL_MERGE_SLERP,
    MODEL_MERGE_TIES as MODEL_MERGE_TIES,
    ModelMergeMethod as ModelMergeMethod,
    ModelMergeOptions as ModelMergeOptions,
    ModelMergeProvenance as ModelMergeProvenance,
    ModelMergeResult as ModelMergeResult,
    ModelMergeSource as ModelMergeSource,
)
from pymlxc.packs.output import (
    LORA_FUSE_PROVENANCE_FILE as LORA_FUSE_PROVENANCE_FILE,
    MODEL_MERGE_PROVENANCE_FILE as MODEL_MERGE_PROVENANCE_FILE,
)
from pymlxc.packs.pack import (
    ModelPackConfig as ModelPackConfig,
    ModelPackOption as ModelPackOption,
    inspect_model_pack as inspect_model_pack,
    validate_model_pack as validate_model_pack,
    with_pack_max_context_length as with_pack_max_context_length,
    with_pack_quantization as with_pack_quantization,
    with_pack_require_chat_template as with_pack_require_chat_template,
)
from pymlxc.packs.pack_types import (
    MODEL_PACK_CHAT_TEMPLATE_FILE as MODEL_PACK_CHAT_TEMPLATE_FILE,
    MODEL_PACK_CHAT_TEMPLATE_NATIVE as MODEL_PACK_CHAT_TEMPLATE_NATIVE,
    MODEL_PACK_CHAT_TEMPLATE_NONE as MODEL_PACK_CHAT_TEMPLATE_NONE,
    MODEL_PACK_FORMAT_GGUF as MODEL_PACK_FORMAT_GGUF,
    MODEL_PACK_FORMAT_MISSING as MODEL_PACK_FORMAT_MISSING,
    MODEL_PACK_FORMAT_MIXED as MODEL_PACK_FORMAT_MIXED,
    MODEL_PACK_FORMAT_SAFETENSORS as MODEL_PACK_FORMAT_SAFETENSORS,
    MODEL_PACK_ISSUE_CONTEXT_TOO_LARGE as MODEL_PACK_ISSUE_CONTEXT_TOO_LARGE,
    MODEL_PACK_ISSUE_ERROR as MODEL_PACK_ISSUE_ERROR,
    MODEL_PACK_ISSUE_INVALID_CONFIG as MODEL_PACK_ISSUE_INVALID_CONFIG,
    MODEL_PACK_ISSUE_INVALID_GGUF as MODEL_PACK_ISSUE_INVALID_GGUF,
    MODEL_PACK_ISSUE_INVALID_TOKENIZER as MODEL_PACK_ISSUE_INVALID_TOKENIZER,
    MODEL_PACK_ISSUE_MISSING_ARCHITECTURE as MODEL_PACK_ISSUE_MISSING_ARCHITECTURE,
    MODEL_PACK_ISSUE_MISSING_CHAT_TEMPLATE as MODEL_PACK_ISSUE_MISSING_CHAT_TEMPLATE,
    MODEL_PACK_ISSUE_MISSING_CONFIG as MODEL_PACK_ISSUE_MISSING_CONFIG,
    MODEL_PACK_ISSUE_MISSING_TOKENIZER as MODEL_PACK_ISSUE_MISSING_TOKENIZER,
    MODEL_PACK_ISSUE_MISSING_WEIGHTS as MODEL_PACK_ISSUE_MISSING_WEIGHTS,
    MODEL_PACK_ISSUE_MIXED_WEIGHT_FORMATS as MODEL_PACK_ISSUE_MIXED_WEIGHT_FORMATS,
    MODEL_PACK_ISSUE_MULTIPLE_GGUF as MODEL_PACK_ISSUE_MULTIPLE_GGUF,
    MODEL_PACK_ISSUE_QUANTIZATION_MISMATCH as MODEL_PACK_ISSUE_QUANTIZATION_MISMATCH,
    MODEL_PACK_ISSUE_UNSUPPORTED_ARCHITECTURE as MODEL_PACK_ISSUE_UNSUPPORTED_ARCHITECTURE,
    MODEL_PACK_ISSUE_WARNING as MODEL_PACK_ISSUE_WARNING,
    ModelPack as ModelPack,
    ModelPackChatTemplateSource as ModelPackChatTemplateSource,
    ModelPackFormat as ModelPackFormat,
    ModelPackIssue as ModelPackIssue,
    ModelPackIssueCode as ModelPackIssueCode,
    ModelPackIssueSeverity as ModelPackIssueSeverity,
)
from pymlxc.packs.quantization import (
    QuantizeOptions as QuantizeOptions,
    QuantizeResult as QuantizeResult,
    quantize_model_pack as quantize_model_pack,
)

_publish(globals())

"""What inspecting a model folder reports."""

from dataclasses import dataclass, field
from enum import Enum

from pymlxc.common.records import OMITEMPTY, key
from pymlxc.packs.gguf_info import GGUFInfo


class ModelPackFormat(str, Enum):
    """The kind of weight files in a pack."""

    MISSING = "missing"
    SAFETENSORS = "safetensors"
    GGUF = "gguf"
    MIXED = "mixed"


class ModelPackChatTemplateSource(str, Enum):
    """Where a pack's chat template comes from."""

    NONE = ""
    FILE = "tokenizer_config.json"
    NATIVE = "native"
    JINJA = "chat_template.jinja"


class ModelPackIssueSeverity(str, Enum):
    """An error makes a pack invalid; a warning does not."""

    ERROR = "error"
    WARNING = "warning"


class ModelPackIssueCode(str, Enum):
    """What is wrong with a pack."""

    MISSING_CONFIG = "missing_config"
    INVALID_CONFIG = "invalid_config"
    MISSING_WEIGHTS = "missing_weights"
    MULTIPLE_GGUF = "multiple_gguf"
    MIXED_WEIGHT_FORMATS = "mixed_weight_formats"
    INVALID_GGUF = "invalid_gguf"
    MISSING_TOKENIZER = "missing_tokenizer"
    INVALID_TOKENIZER = "invalid_tokenizer"
    UNSUPPORTED_ARCHITECTURE = "unsupported_architecture"
    MISSING_ARCHITECTURE = "missing_architecture"
    MISSING_CHAT_TEMPLATE = "missing_chat_template"
    QUANTIZATION_MISMATCH = "quantization_mismatch"
    CONTEXT_TOO_LARGE = "context_too_large"


MODEL_PACK_FORMAT_MISSING = ModelPackFormat.MISSING
MODEL_PACK_FORMAT_SAFETENSORS = ModelPackFormat.SAFETENSORS
MODEL_PACK_FORMAT_GGUF = ModelPackFormat.GGUF
MODEL_PACK_FORMAT_MIXED = ModelPackFormat.MIXED
MODEL_PACK_CHAT_TEMPLATE_NONE = ModelPackChatTemplateSource.NONE
MODEL_PACK_CHAT_TEMPLATE_FILE = ModelPackChatTemplateSource.FILE
MODEL_PACK_CHAT_TEMPLATE_NATIVE = ModelPackChatTemplateSource.NATIVE
MODEL_PACK_ISSUE_ERROR = ModelPackIssueSeverity.ERROR
MODEL_PACK_ISSUE_WARNING = ModelPackIssueSeverity.WARNING
MODEL_PACK_ISSUE_MISSING_CONFIG = ModelPackIssueCode.MISSING_CONFIG
MODEL_PACK_ISSUE_INVALID_CONFIG = ModelPackIssueCode.INVALID_CONFIG
MODEL_PACK_ISSUE_MISSING_WEIGHTS = ModelPackIssueCode.MISSING_WEIGHTS
MODEL_PACK_ISSUE_MULTIPLE_GGUF = ModelPackIssueCode.MULTIPLE_GGUF
MODEL_PACK_ISSUE_MIXED_WEIGHT_FORMATS = ModelPackIssueCode.MIXED_WEIGHT_FORMATS
MODEL_PACK_ISSUE_INVALID_GGUF = ModelPackIssueCode.INVALID_GGUF
MODEL_PACK_ISSUE_MISSING_TOKENIZER = ModelPackIssueCode.MISSING_TOKENIZER
MODEL_PACK_ISSUE_INVALID_TOKENIZER = ModelPackIssueCode.INVALID_TOKENIZER
MODEL_PACK_ISSUE_UNSUPPORTED_ARCHITECTURE = ModelPackIssueCode.UNSUPPORTED_ARCHITECTURE
MODEL_PACK_ISSUE_MISSING_ARCHITECTURE = ModelPackIssueCode.MISSING_ARCHITECTURE
MODEL_PACK_ISSUE_MISSING_CHAT_TEMPLATE = ModelPackIssueCode.MISSING_CHAT_TEMPLATE
MODEL_PACK_ISSUE_QUANTIZATION_MISMATCH = ModelPackIssueCode.QUANTIZATION_MISMATCH
MODEL_PACK_ISSUE_CONTEXT_TOO_LARGE = ModelPackIssueCode.CONTEXT_TOO_LARGE


@dataclass
class ModelPackIssue:
    """One finding about a pack."""

    severity: ModelPackIssueSeverity
    code: ModelPackIssueCode
    message: str
    path: str = field(default="", metadata=OMITEMPTY)


@dataclass
class ModelPack:
    """A model folder's files, its model's main sizes, and what is wrong with it."""

    path: str = ""
    root: str = ""
    format: ModelPackFormat = ModelPackFormat.MISSING
    config_path: str = field(default="", metadata=OMITEMPTY)
    weight_files: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    tokenizer_path: str = field(default="", metadata=OMITEMPTY)
    tokenizer_config_path: str = field(default="", metadata=OMITEMPTY)
    architecture: str = field(default="", metadata=OMITEMPTY)
    supported_architecture: bool = False
    native_loadable: bool = False
    requires_python_conversion: bool = False
    has_tokenizer: bool = False
    has_chat_template: bool = False
    chat_template_source: ModelPackChatTemplateSource = field(
        default=ModelPackChatTemplateSource.NONE, metadata=OMITEMPTY
    )
    chat_template: str = field(default="", metadata=OMITEMPTY)
    quant_bits: int = field(default=0, metadata=OMITEMPTY)
    quant_group: int = field(default=0, metadata=OMITEMPTY)
    context_length: int = field(default=0, metadata=OMITEMPTY)
    num_layers: int = field(default=0, metadata=OMITEMPTY)
    hidden_size: int = field(default=0, metadata=OMITEMPTY)
    vocab_size: int = field(default=0, metadata=OMITEMPTY)
    gguf: GGUFInfo | None = field(default=None, metadata=OMITEMPTY)
    issues: list[ModelPackIssue] = field(default_factory=list, metadata=OMITEMPTY)
    ok: bool = field(default=False, metadata=key("valid"))

    def valid(self) -> bool:
        """Whether inspection found no error."""
        return self.ok

    def has_issue(self, code: ModelPackIssueCode | str) -> bool:
        """Whether inspection found an issue with this code."""
        return any(issue.code == code for issue in self.issues)

    def has_error_issue(self) -> bool:
        """Whether any issue is an error."""
        return any(issue.severity == ModelPackIssueSeverity.ERROR for issue in self.issues)

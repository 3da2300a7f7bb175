"""What a preparer keeps for one loaded engine."""

from npu_runtime.chat.model import ChatModel
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.triton.loaded import LoadedEngine

_LEAST_COUNTED_TOKENS = 128 << 10


class ServedModel:
    def __init__(self, engine: LoadedEngine) -> None:
        self.engine = engine
        self.limits = engine.config.request_limits
        self.tokenizer = Tokenizer.of(engine.config)
        # If the tower is left out, an image is refused later, with the cause.
        takes_images = bool(engine.image_format or engine.image_absence)
        self.chat = ChatModel(self.tokenizer, engine.config, engine.max_model_len, takes_images)
        # Clients count or truncate texts that do not fit the model. Tokenizing takes about 200 bytes for each
        # character, so this has a limit too.
        self.most_counted_tokens = max(2 * engine.max_model_len, _LEAST_COUNTED_TOKENS)
        self.chat_for_counting = ChatModel(
            self.tokenizer, engine.config, self.most_counted_tokens, takes_images
        )

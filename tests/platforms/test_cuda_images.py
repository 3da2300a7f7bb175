from tests.emulator import scenarios
from tests.emulator.images import check_images, decode_step_of
from tests.platforms.test_cuda import ON_BOTH
from tests.support import images


@ON_BOTH
def test_images_agree_with_transformers(load, gpu, tmp_path, platform):
    folder = images.write(tmp_path, "qwen3-vl")
    llm = load(folder, platform=platform, dtype="float16", **scenarios.CROWDED, **scenarios.TWO_SIZES)
    check_images(llm, folder)
    if platform == "emulated_cuda":
        memory = gpu.runtime.memory
        assert decode_step_of(llm, memory, images.mixed_prompts()[3]) == decode_step_of(
            llm, memory, "the fox"
        )

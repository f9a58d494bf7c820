"""SmolVLM: a vision tower in front of a language model of another family."""

from transformers import BatchFeature

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.images import ImageLayout


class Tiles(ImageLayout):
    """Tiles row by row, each under its label, and then the whole image at the size of one tile."""

    processor_settings = {"return_row_col_info": True}  # noqa: RUF012

    def tokens(self, inputs: BatchFeature) -> list[int]:
        vision = self.config.vision_config
        tile = "<image>" * (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        edge, rows, columns = (
            "<fake_token_around_image>",
            int(inputs["rows"][0][0]),
            int(inputs["cols"][0][0]),
        )
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join([*lines, "\n" if lines else "", edge, "<global-img>", tile, edge])
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parts(self, inputs: BatchFeature) -> list[BatchFeature]:
        names, tiles = {"pixel_values", "pixel_attention_mask"} & set(inputs), inputs["pixel_values"].shape[1]
        return [BatchFeature({name: inputs[name][:, [tile]] for name in names}) for tile in range(tiles)]


FAMILY = Family("SmolVLM", (), images={"idefics3": Tiles, "smolvlm": Tiles})

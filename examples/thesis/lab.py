"""What the thesis's experiments share: their options, their store, and a number for how well a map clusters."""

import argparse
import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.neighbors import NearestNeighbors

import actstore as ax
from actstore import analyze

GENRES = ("fantasy", "scifi", "sports")
QUESTIONS = {
    "genre": "\nQ: What is the genre of this story? Answer in one word\nA:",
    "likelihood": "\nQ: How likely is it that this story could occur? Answer in one word\nA:",
    "continuation": "\nQ: Continue this story.\nA:",
}
_CORPUS = files("actstore.commands") / "corpus"


class Lab:
    def __init__(self, name: str, about: str | None) -> None:
        parser = argparse.ArgumentParser(description=about)
        parser.add_argument("--model", default="gpt2")
        parser.add_argument("--out", type=Path, default=Path("thesis-results"), help="for the stores and figures")
        parser.add_argument("--size", type=int, default=200, help="the most texts in a dataset")
        parser.add_argument(
            "--stories", type=Path, help="a folder of fantasy*, scifi* and sports*.json: lists of texts"
        )
        parser.add_argument("--pages", type=Path, help="a folder of general .txt files")
        parser.add_argument("--languages", type=Path, help="a folder with a .txt file of lines for each, or one JSON")
        self.options = parser.parse_args()
        self.name, self.size = name, self.options.size
        self.folder = self.options.out / Path(self.options.model).name

    def stories(self, genre: str) -> list[str]:
        """From --stories, or the demo's."""
        if self.options.stories is None:
            corpus = [json.loads(line) for line in (_CORPUS / "stories.jsonl").read_bytes().splitlines()]
            return [story["text"] for story in corpus if story["genre"] == genre][: self.size]
        found = sorted(self.options.stories.glob(f"{genre}*.json"))
        if not found:
            raise SystemExit(f"{self.options.stories} has no {genre}*.json. Name a folder that has.")
        return list(json.loads(found[0].read_bytes()))[: self.size]

    def pages(self, longest: int | None = 1000) -> list[str]:
        """From --pages those under `longest` characters, as the thesis takes them; or the demo's prose."""
        if self.options.pages is None:
            return [json.loads(line)["text"] for line in (_CORPUS / "prose.jsonl").read_bytes().splitlines()][
                : self.size
            ]
        texts = [file.read_text(encoding="utf-8") for file in sorted(self.options.pages.rglob("*.txt"))]
        return [text for text in texts if longest is None or len(text) < longest][: self.size]

    def extract(self, name: str, texts: Any, **options: Any) -> ax.Selection:
        """A dataset with the thesis's settings: position 0 kept, and rows centred. A rerun finds it stored."""
        store, stored = self.folder / "acts", f"{self.name}-{name.replace(' ', '_')}-{self.size}"
        ax.extract_activations(store, texts, name=stored, model=self.options.model, **options)
        return ax.open_store(store)[stored].select(keep_first=True, center_rows=True, name=name)

    def layers(self, count: int = 4) -> list[int]:
        """So many of the model's layers, from the first to the last."""
        last = (ax.open_store(self.folder / "acts").model.layers or 1) - 1
        return sorted({round(last * step / (count - 1)) for step in range(count)})

    def keep(self, result: ax.Result, label: str, figure: str | None = None) -> pd.DataFrame:
        """Save a result and its figure."""
        path = self.folder / f"{self.name}-{label}"
        result.save(f"{path}.parquet")
        ax.plot(result, output=f"{path}.png", figure=figure)
        print(f"\n{path}.png")
        return result.table

    def maps(self, datasets: list[ax.Selection], *columns: str) -> None:
        """Draw t-SNE maps, and print the share of each point's five nearest neighbours that have its label."""
        chosen = [dataset.select(hooks="resid_post", layers=self.layers()) for dataset in datasets]
        result = analyze.tsne(chosen, color=columns[0] if columns else None)
        table = self.keep(result, "tsne")
        ax.plot(result, output=self.folder / f"{self.name}-tsne.html")
        rows = pd.concat([dataset.select(pool="last").rows.assign(dataset=dataset.name) for dataset in chosen])
        shares: dict[str, dict[int, float]] = {column: {} for column in columns or ["dataset"]}
        for layer, points in table.groupby("layer"):
            near = NearestNeighbors(n_neighbors=min(5, len(points) - 1)).fit(points[["x", "y"]]).kneighbors()[1]
            known = points[["dataset", "sequence"]].merge(rows, on=["dataset", "sequence"])
            for column in shares:
                labels = pd.factorize(known[column])[0]
                shares[column][layer] = (labels[near] == labels[:, None]).mean()
        print("Neighbours that share a point's label, by layer:")
        print(pd.DataFrame(shares).T.round(2).to_string())

    def reconstruct(self, datasets: list[ax.Selection], fit: ax.Selection) -> None:
        """Draw and print how well one component of `fit` reconstructs each dataset's block outputs."""
        outputs = [dataset.select(hooks="resid_post") for dataset in datasets]
        table = self.keep(analyze.reconstruction(outputs, fit=fit, k=1), "reconstruction")
        print(table.pivot_table("accuracy", "dataset", "layer", sort=False).round(2).to_string())

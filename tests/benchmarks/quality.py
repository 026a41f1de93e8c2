"""How good the default models for tables and images are."""

import gzip
import io
import json
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import ROUNDS, run, trained

BROWNLEE = "jbrownlee/Datasets/d20fcb6402ae34e653d4513b00f39257bb37ed7f"
SEABORN = "mwaskom/seaborn-data/71e2436a092d714350de0fc409ca8a8714e7e78f"
LANTZ = "stedy/Machine-Learning-with-R-datasets/ff933238d9c30da179b7e3ad4b6ca938d67efc53"
# By file: its repository, its target (by index, where it has no header), whether that is a quantity, and the columns that restate it.
TABLES = {
    "penguins.csv": (SEABORN, "body_mass_g", True, []),
    "wisc_bc_data.csv": (LANTZ, "diagnosis", False, ["id"]),
    "pima-indians-diabetes.csv": (BROWNLEE, 8, False, []),
    "titanic.csv": (SEABORN, "survived", False, ["alive"]),
    "winequality-red.csv": (BROWNLEE, 11, True, []),
    "abalone.csv": (BROWNLEE, 8, True, []),
    "taxis.csv": (SEABORN, "tip", True, ["total", "pickup", "dropoff"]),
    "mammography.csv": (BROWNLEE, 6, False, []),
    "letterdata.csv": (LANTZ, "letter", False, []),
    "diamonds.csv": (SEABORN, "price", True, []),
}
CHECKSUMS = {
    "penguins.csv": "e07636bd8af74260099ea2f8678e2eabbf35def579940cc76f67061ee16c06c1",
    "wisc_bc_data.csv": "def241f3adf050f003d6b00bec7b6d4d51aea16979f4a795ef1ca0a9ce114c7b",
    "pima-indians-diabetes.csv": "6bfe5d0f379d17a0e0819b996407e3c09bf80febd4287f2ed212190dfff154af",
    "titanic.csv": "81787d320d7f7b03df935e91de8bd19e11d45c5bbcab86ef4d4a76dc91b7d4f2",
    "winequality-red.csv": "c9614512e980f1cbd221c796daa97f00c4898c3cd1716863abac60f6cd1a522e",
    "abalone.csv": "eb2de13be807e9bb9ec4128b9c89b98ab23d7739121cfd17b7dde69b46ba7bf6",
    "taxis.csv": "08d6d71784dbaa2651fee37fc03389754194c05d72d2d19cbc2c799dea6ac09d",
    "mammography.csv": "7d3dea3f075f30bbdbb8980e7725684059b4fe3d0f850fadd0f635f6993d8730",
    "letterdata.csv": "8db4f042f6aa77bc3665ac4ca07fd6b7680386d67376eefeec23d25b477b1c06",
    "diamonds.csv": "9574730b03aba241d899c4a97511c5061b19358fab89510774fb6c24168345c4",
}
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def read_table(name):
    """Returns up to 50,000 different rows, mixed, with the target as y."""
    import pandas

    from steadytrain.data.download import download

    repository, target, _, dropped = TABLES[name]
    folder = download("tables", f"https://raw.githubusercontent.com/{repository}", {name: CHECKSUMS[name]})
    table = pandas.read_csv(folder / name, header=None if isinstance(target, int) else 0).drop(
        columns=dropped
    )
    table = table.rename(columns=lambda column: "y" if column == target else f"x {column}")
    return table.dropna(subset="y").drop_duplicates().sample(frac=1, random_state=0)[:50_000]


def rivals_answers(train, test, is_quantity):
    """Yields those of untuned boosted trees, and then of a linear model whose strength is chosen by cross-validation."""
    import pandas
    from sklearn import ensemble, impute, linear_model, pipeline, preprocessing

    inputs = pandas.concat([train, test]).drop(columns="y")
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    trees = ensemble.HistGradientBoostingRegressor if is_quantity else ensemble.HistGradientBoostingClassifier
    linear = (
        linear_model.RidgeCV(np.logspace(-2, 4, 13))
        if is_quantity
        else linear_model.LogisticRegressionCV(
            Cs=np.logspace(-2, 1, 4), cv=3, scoring="neg_log_loss", max_iter=200
        )
    )
    linear = pipeline.make_pipeline(
        impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler(), linear
    )
    for model, given in (trees(random_state=0), inputs), (linear, pandas.get_dummies(inputs, dtype=float)):
        model.fit(given[: len(train)], train.y)
        yield (
            model.predict(given[len(train) :])[:, None]
            if is_quantity
            else model.predict_proba(given[len(train) :])
        )


def our_answers(train, test, is_quantity):
    """Also returns the run's seconds, and the rows that it has trained on."""
    import pandas

    with tempfile.TemporaryDirectory() as scratch:
        train.to_csv(f"{scratch}/old.csv", index=False), test.to_csv(f"{scratch}/new.csv", index=False)
        overrides = (
            "data=table",
            f"data.path={scratch}/old.csv",
            "data.target=y",
            *["task=regression"] * is_quantity,
        )
        with trained(*overrides) as (seconds, folder, _):
            printed = run("-m", "steadytrain", "predict", folder, f"{scratch}/new.csv")[1]
            held_out = pandas.read_parquet(folder / "data/valid.parquet")["row in source"]
    answers = pandas.read_csv(io.StringIO(printed)).filter(
        regex="^prediction" if is_quantity else "^probability"
    )
    return answers.to_numpy(), seconds, train.drop(train.index[held_out])


def tables():
    """The defaults' test error over scikit-learn's: boosted trees on the same rows, those with our validation rows too, and a linear model on all"""
    ratios = []
    for name, (_, _, is_quantity, _) in TABLES.items():
        table = read_table(name)
        train, test = table[len(table) // 5 :], table[: len(table) // 5]
        wanted = test.y.to_numpy()[:, None]
        wanted = wanted if is_quantity else wanted == np.unique(table.y)
        answers, seconds, same_rows = our_answers(train, test, is_quantity)
        rivals = next(rivals_answers(same_rows, test, is_quantity)), *rivals_answers(train, test, is_quantity)
        ours, *theirs = (((one - wanted) ** 2).sum(1) for one in (answers, *rivals))
        ratios.append([(ours.mean() / errors.mean()) ** 0.5 for errors in theirs])
        noise = (ours - theirs[-1]).std() / len(test) ** 0.5 / theirs[-1].mean() / 2
        shown = "".join(f"{ratio:8.3f}" for ratio in ratios[-1])
        print(f"  {name:<26}{len(table):>7,} rows {seconds:>4.0f} s{shown} ± {noise:.3f}", flush=True)
    means = "".join(f"{statistics.geometric_mean(column):8.3f}" for column in zip(*ratios, strict=True))
    print(f"  {'geometric mean':<45}{means}")


def tested(tag, *overrides):
    with trained(*overrides) as (seconds, folder, _):
        return seconds, json.loads((folder / "run.json").read_text())["metrics"][tag]


def housing():
    """The defaults' test RMSE on California housing, for each seed"""
    folder = Path(os.environ.get("STEADYTRAIN_DATA", ""), "housing").absolute()
    overrides = "data=table", f"data.path={folder}", "data.target=median_house_value", "task=regression"
    for seed in range(ROUNDS if folder.is_dir() else 0):
        print("  {1:,.0f} in {0:.0f} s".format(*tested("test/rmse", *overrides, f"seed={seed}")), flush=True)
    if not folder.is_dir():
        print("  Skipped: it needs housing/ in DATA.")


def write_fashion(root):
    from PIL import Image

    for split, prefix in ("train", "train"), ("test", "t10k"):
        pictures, labels = (
            np.frombuffer(
                gzip.decompress((FASHION / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset
            )
            for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
        )
        for number, (pixels, label) in enumerate(zip(pictures.reshape(-1, 28, 28), labels, strict=True)):
            Path(root, split, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path(root, split, str(label), f"{number}.png"))


def fashion():
    """The defaults' test accuracy on Fashion-MNIST, as a folder of PNG files, and the whole process's time"""
    if not FASHION.is_dir():
        return print("  Skipped: it needs Debian's dataset-fashion-mnist.")
    with tempfile.TemporaryDirectory() as scratch:
        write_fashion(scratch)
        return print(
            "  {1:.2%} in {0:.0f} s".format(
                *tested("test/accuracy", "data=image_folder", f"data.path={scratch}")
            )
        )

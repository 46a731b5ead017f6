"""Reviews, comments, posts and sentences: as text, and as TF-IDF reduced to 128 dimensions."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from originals.files import member, save, shuffled

DIMENSIONS = 128
VIDEOS = ["01-Psy", "02-KatyPerry", "03-LMFAO", "04-Eminem"]
DISASTERS = [
    "2012_Colorado_wildfires",
    "2012_Typhoon_Pablo",
    "2013_Alberta_floods",
    "2013_Australia_bushfire",
    "2013_Colorado_floods",
    "2013_Queensland_floods",
]
INFORMATION = [
    "Affected individuals",
    "Infrastructure and utilities",
    "Donations and volunteering",
    "Caution and advice",
    "Sympathy and support",
]
MARKUP = re.compile(r"</?[a-z][^>]*>|\ufeff")
# Links, addresses, user names and phone numbers point to people, and give the label away.
LINKS = re.compile(r"\S*(https?:|\bwww\.|\w\.(com|net|org)\b|watch\?v=|\w@\w)\S*|\bhttps?\b")
CONTACTS = re.compile(r"(RT )?@ ?\w+:?|\b\d{3}[-. ]\d{3}[-. ]\d{4}\b")


def clean(post: str) -> str:
    plain = html.unescape(MARKUP.sub(" ", post))
    return " ".join(CONTACTS.sub(" ", LINKS.sub(" ", plain)).split())


def posts(texts: pd.Series, labels: pd.Series) -> pd.DataFrame:
    """Cleaned posts, each once: a repeat could land on both sides of a split."""
    cleaned = [clean(text) for text in texts]
    letters = pd.Series([re.sub(r"\W", "", text.lower()) for text in cleaned])
    return pd.DataFrame({"text": cleaned, "label": list(labels)})[(letters != "") & ~letters.duplicated()]


def reduce(domains: dict[str, pd.DataFrame], **terms: object) -> list[np.ndarray]:
    """Each domain's rows, in one space that is fitted to all of them without labels."""
    weights = TfidfVectorizer(min_df=2, sublinear_tf=True, **terms).fit_transform(pd.concat(domains.values()).text)
    x = TruncatedSVD(DIMENSIONS, random_state=0).fit_transform(weights)
    return np.split(x, np.cumsum([len(table) for table in domains.values()])[:-1])


def save_both_forms(out: Path, domains: dict[str, pd.DataFrame], **terms: object) -> None:
    for seed, ((name, table), x) in enumerate(zip(domains.items(), reduce(domains, **terms), strict=True)):
        save(out / name, x.astype(np.float16), table.label, seed)
        table.iloc[shuffled(len(table), seed)].to_csv(out / f"{name}.csv.gz", index=False)


def reviews(archive: Path, product: str) -> pd.DataFrame:
    rows = []
    for label in "negative", "positive":
        content = member(archive, f"{product}/{label}.parsed").read().decode()
        rows += [(" ".join(text.split()), label) for text in re.findall("<review>(.*?)</review>", content, re.DOTALL)]
    return pd.DataFrame(rows, columns=["text", "label"]).drop_duplicates("text")


def reviews_lsa(out: Path, archive: Path) -> None:
    domains = {product: reviews(archive, product) for product in ("books", "dvd", "electronics", "kitchen")}
    reduced = reduce(domains)
    spread = np.concatenate(reduced).std()
    for (product, table), x in zip(domains.items(), reduced, strict=True):
        save(out / product, (x / spread).astype(np.float16), table.label == "positive", seed=0)


def reviews_text(out: Path, archive: Path) -> None:
    for product in "books", "kitchen":
        table = reviews(archive, product)
        table = table.iloc[shuffled(len(table), 0)].groupby("label").head(500)
        table.assign(text=table.text.str[:600]).to_csv(out / f"{product}.csv.gz", index=False)


def spam(out: Path, archive: Path) -> None:
    domains = {}
    for video in VIDEOS:
        table = pd.read_csv(member(archive, f"Youtube{video}.csv"), keep_default_na=False)
        domains[video[3:].lower()] = posts(table.CONTENT, table.CLASS)
    save_both_forms(out, domains)


def appeals(out: Path, archive: Path) -> None:
    domains = {}
    for disaster in DISASTERS:
        table = pd.read_csv(member(archive, f"{disaster}-tweets_labeled.csv"), skipinitialspace=True)
        table = table[table["Information Type"].isin(INFORMATION)]
        domains[disaster[5:].lower()] = posts(table["Tweet Text"], table["Information Type"].map(INFORMATION.index))
    save_both_forms(out, domains)


def languages(out: Path, archive: Path) -> None:
    domains = {}
    for third, language in enumerate(["indonesian", "minangkabau", "javanese"]):
        parts = [member(archive, f"sentiment/{language}/{part}.csv") for part in ("train", "valid", "test")]
        table = pd.concat(map(pd.read_csv, parts)).sort_values("id")
        # The languages are translations of one set of sentences, so each takes a different third.
        table = table.iloc[shuffled(len(table), 0)[third::3]]
        labels = table.label.map(["negative", "neutral", "positive"].index)
        domains[language] = pd.DataFrame({"text": table.text.str.split().str.join(" "), "label": labels})
    # Related languages share parts of words more often than whole ones.
    save_both_forms(out, domains, analyzer="char_wb", ngram_range=(3, 5))

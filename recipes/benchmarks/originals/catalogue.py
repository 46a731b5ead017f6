"""Where each folder's originals are, whom to credit, and which function builds it."""

from collections.abc import Callable
from dataclasses import dataclass

from originals import pictures, signals, tables, texts


@dataclass(frozen=True)
class Source:
    #: The name to save each file under, and its address.
    files: dict[str, str]
    credit: str
    licence: str = "none known, so keep to research"


@dataclass(frozen=True)
class Folder:
    #: Takes the folder to fill, then the source's files in their order.
    build: Callable[..., None]
    source: Source
    packages: tuple[str, ...] = ()


def uci(number: int, name: str) -> dict[str, str]:
    return {f"{name}.zip": f"https://archive.ics.uci.edu/static/public/{number}/{name}.zip"}


def github(repository: str, commit: str = "HEAD") -> dict[str, str]:
    return {f"{repository.split('/')[1]}.zip": f"https://github.com/{repository}/archive/{commit}.zip"}


def under(address: str, *names: str) -> dict[str, str]:
    return {name: f"{address}/{name}" for name in names}


BY, BY_SA = "CC BY 4.0", "CC BY-SA 4.0"
DIGITS = Source(
    under("https://ossci-datasets.s3.amazonaws.com/mnist", "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")
    | under("https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass", "usps.bz2", "usps.t.bz2"),
    "LeCun, Cortes and Burges (MNIST); Hull 1994 and Le Cun et al. 1990 (USPS)",
)
PHOTOS = Source(
    github("ChristophRaab/Office_Caltech_DA_Dataset", "91ad5c3f5b7b205083692e2aa62630692596cb1a"),
    "Saenko et al. 2010, Griffin et al. 2007 and Gong et al. 2012",
)
OFFICE31 = Source(github("syorami/DDC-transfer-learning"), "Saenko et al. 2010")
SURF = Source(github("LeiTian-qj/CMMS"), "Gong et al. 2012")
WIFI = Source(github("mgong2/DA_Infer", "18be47baa0998d44cd54ab49eb3ed1ad0422c42c"), "Kai Zhang et al. 2013")
REVIEWS = Source(
    github("yftah89/PBLM-Domain-Adaptation", "2eef6454720535ceac864d1c07852f61d61e963c"),
    "Blitzer, Dredze and Pereira 2007",
)
HEART = Source(uci(45, "heart+disease"), "Janosi, Steinbrunn, Pfisterer and Detrano", BY)
ACTIVITY = Source(
    uci(341, "smartphone+based+recognition+of+human+activities+and+postural+transitions"),
    "Reyes-Ortiz, Anguita et al. (HAPT)",
    "non-commercial",
)
GAS = Source(uci(224, "gas+sensor+array+drift+dataset"), "Vergara et al. 2012", "research only, non-commercial")
SPEECH = Source(github("Jakobovski/free-spoken-digit-dataset"), "the Free Spoken Digit Dataset", BY_SA)
DEFECTS = Source(github("klainfo/DefectData", "a7f9b9724611c22a2f66734032f222a39b4749ed"), "Jureczko and Madeyski 2010")
INCOME = Source(uci(2, "adult"), "Becker and Kohavi 1996", BY)
ECG = Source(
    under("https://physionet.org/static/published-projects/mitdb", "mit-bih-arrhythmia-database-1.0.0.zip"),
    "Moody and Mark 2001 (MIT-BIH, on PhysioNet)",
    "ODC-By 1.0",
)
SPAM = Source(uci(380, "youtube+spam+collection"), "Alberto, Lochter and Almeida 2015", BY)
WEATHER = Source(
    under(
        "https://github.com/vlosing/driftDatasets/raw/master/realWorld/weather",
        "NEweather_data.csv",
        "NEweather_class.csv",
    ),
    "NOAA; Elwell and Polikar 2011",
)
EEG = Source(github("jordan-bird/eeg-feature-generation"), "Bird et al. 2018")
POSTURE = Source(
    uci(427, "activity+recognition+with+healthy+older+people+using+a+batteryless+wearable+sensor"),
    "Shinmoto Torres et al. 2013",
    BY,
)
LANGUAGES = Source(github("IndoNLP/nusax"), "Winata et al. 2023 (NusaX)", BY_SA)
APPEALS = Source(github("sajao/CrisisLex"), "Olteanu, Vieweg and Castillo 2015")
SOLAR = Source({}, "Buerhop-Lutz et al. 2018; Deitsch et al. 2019 and 2021 (ELPV)", "CC BY-NC-SA 4.0, non-commercial")
AIR = Source(uci(501, "beijing+multi+site+air+quality+data"), "Shuyi Zhang et al. 2017", BY)
BIKES = Source(uci(275, "bike+sharing+dataset"), "Fanaee-T and Gama 2013", BY)

FOLDERS = {
    folder.build.__name__: folder
    for folder in [
        Folder(pictures.digits, DIGITS),
        Folder(pictures.office_caltech, PHOTOS),
        Folder(pictures.office_caltech_resnet18, PHOTOS, ("timm",)),
        Folder(pictures.office31_resnet50, OFFICE31, ("timm",)),
        Folder(pictures.office_caltech_surf, SURF),
        Folder(pictures.surf, SURF),
        Folder(pictures.solar, SOLAR, ("elpv-dataset",)),
        Folder(texts.reviews_lsa, REVIEWS),
        Folder(texts.reviews_text, REVIEWS),
        Folder(texts.spam, SPAM),
        Folder(texts.languages, LANGUAGES),
        Folder(texts.appeals, APPEALS),
        Folder(tables.heart, HEART),
        Folder(tables.gas, GAS),
        Folder(tables.defects, DEFECTS),
        Folder(tables.income, INCOME),
        Folder(tables.weather, WEATHER),
        Folder(tables.posture, POSTURE),
        Folder(tables.wifi, WIFI),
        Folder(tables.air, AIR),
        Folder(tables.bikes, BIKES),
        Folder(signals.activity, ACTIVITY),
        Folder(signals.speech, SPEECH),
        Folder(signals.ecg, ECG),
        Folder(signals.eeg, EEG),
    ]
}

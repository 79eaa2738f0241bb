"""Rebuild the table behind `distcal demo`. Needs statsmodels, which ships the data.

The data are the 1996 American National Election Study, in the public domain, and each label is the
respondent's own answer. A multinomial logit fitted on college graduates scores everyone else, so
the scores are out of sample and their totals are off, as a real model's would be.
"""

from pathlib import Path

import pandas as pd
import statsmodels.api as sm

FOLDER = Path(__file__).parents[1] / "distcal" / "demo"
PARTIES = ["democrat", "independent", "republican"]
PARTY_OF_ANSWER = [0, 0, 1, 1, 1, 2, 2]  # those who only lean count as independent
PREDICTORS = ["selfLR", "age", "income", "logpopul"]
COLLEGE_DEGREE = 5


def main() -> None:
    survey = sm.datasets.anes96.load_pandas().data
    party = survey["PID"].map(lambda answer: PARTY_OF_ANSWER[int(answer)])
    design = sm.add_constant(survey[PREDICTORS])
    graduate = survey["educ"] >= COLLEGE_DEGREE
    model = sm.MNLogit(party[graduate], design[graduate]).fit(disp=False)

    table = model.predict(design[~graduate]).set_axis([f"p_{name}" for name in PARTIES], axis=1)
    table["label"] = party[~graduate].map(PARTIES.__getitem__)
    table.to_csv(FOLDER / "anes96.csv", index_label="respondent")
    counts = table["label"].value_counts()[PARTIES]
    targets = pd.DataFrame({"class": PARTIES, "total": counts.to_numpy()})
    targets.to_csv(FOLDER / "anes96.targets.csv", index=False)


if __name__ == "__main__":
    main()

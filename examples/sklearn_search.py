"""Tune a support vector machine on scikit-learn's digits, with the fits spread over workers.

    python examples/sklearn_search.py                   # on this machine
    python examples/sklearn_search.py --slurm -n 16     # on a Slurm cluster

It needs scikit-learn, here and on the workers.
"""

import argparse

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.svm import SVC

from managers import LocalManager, SlurmManager
from workers import add_workers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("-n", type=int, default=2, help="how many workers (default: 2)")
parser.add_argument("--slurm", action="store_true", help="start them as a Slurm job")
parser.add_argument("--partition", help="the job's partition")
parser.add_argument("--account", help="the job's account")
options = parser.parse_args()

if options.slurm:
    add_workers(SlurmManager(options.n, time="10m", memory="1G", partition=options.partition, account=options.account))
else:
    add_workers(LocalManager(options.n))

images, digits = load_digits(return_X_y=True)
with joblib.parallel_config(backend="workers"):
    scores = cross_val_score(SVC(), images, digits, cv=3)
    search = GridSearchCV(SVC(), {"C": [1, 10], "gamma": [0.0001, 0.001]}, cv=3).fit(images, digits)

print("default settings:", " ".join(f"{score:.6f}" for score in scores))
for settings, score in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True):
    print(f"{settings}: {score:.6f}")
print("best:", search.best_params_)

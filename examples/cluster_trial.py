"""The power of a cluster trial.

Twenty clinics enrol 15 patients each, and half of the clinics give the treatment. Each simulated
trial is analysed by a logistic regression with a random intercept. The more the clinics differ,
the less power the trial has.
"""

import numpy as np

import jaxest as jx

clinic = np.repeat(np.arange(20), 15)
design = {"clinic": clinic, "treated": clinic % 2}


def trial(sd):
    """The treatment raises the log odds of recovery by one, and clinics differ by `sd`."""
    coef = {"p": [-0.5, 1.0], "clinic.sd": sd}
    return jx.Regression(jx.Bernoulli(), "recovered ~ treated + (1 | clinic)", coef=coef)


truths = {"alike": trial(0.4), "unlike": trial(0.8)}
study = jx.study(truths, design=design, replicates=200, key=0, nodes=9)

table = study.to_frame().query("parameter == 'p[treated]'")
print(table[["scenario", "bias", "coverage", "power", "power_mcse"]].to_string(index=False))
jx.plot(study, measures=["power", "coverage"], parameters="p[treated]").savefig("cluster_trial.png")

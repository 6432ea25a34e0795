from fssl_lab.measure.scoring import score_answers


def score_classifier(classify, test, trigger, target):
    return score_answers(test.labels, target, classify(test.images), classify(trigger.stamp(test.images)))

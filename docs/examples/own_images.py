"""Learn a folder of photographs, add more classes later without the old images, and classify new files."""

import argparse

from avalanche.training.plugins import EvaluationPlugin

import crwn_avalanche as crwn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", help="a folder with a folder for each class")
parser.add_argument("more", help="another such folder, with new classes or more of the old ones")
parser.add_argument("images", nargs="+", help="files to classify")
parser.add_argument("--backbone", default="facebook/dinov2-small", help="needs the extra `transformers`")
parser.add_argument("--size", type=int, default=224, help="the side that images are brought to")
parser.add_argument("--units", type=int, default=7000, help="fewer need less memory")
parser.add_argument("--out", default="photo-model", help="where the model is stored")
args = parser.parse_args()

benchmark = crwn.FolderTasks(args.photos, size=args.size)
model = crwn.ClosedFormNet(
    benchmark.input_shape, benchmark.n_classes, backbone=args.backbone, units=args.units
)
metrics = crwn.TaskMetrics()
strategy = crwn.ClosedForm(model=model, evaluator=EvaluationPlugin(metrics, loggers=[]))
strategy.train(benchmark.train_stream)
strategy.eval(benchmark.test_stream)
print(f"Accuracy on the held-out fifth: {metrics.result()['final_accuracy']:.1%}")
crwn.save(model, args.out)

# From here on the stored model is enough, so this part could run on another day and another machine.
update = crwn.learn(args.out, args.more)
print(f"New classes: {', '.join(update.new_classes)}")

for prediction in crwn.predict(crwn.load(args.out), args.images):
    remark = ", but it is like no known class" if prediction.unknown else ""
    print(f"{prediction.file}: {prediction.class_name} ({prediction.confidence:.0%}){remark}")

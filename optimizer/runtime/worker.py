"""The child process. It runs as a script and imports nothing of ours."""

import os
import sys
from multiprocessing.connection import Connection

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def serve(connection: Connection) -> None:
    while True:
        try:
            model, folder, feeds = connection.recv()
        except EOFError:
            return
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.disable_prepacking", "1")
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        try:
            connection.send(onnxruntime.InferenceSession(model, options).run(None, feeds))
        except Exception as error:
            connection.send(str(error))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

/** Runs `tf-dap lsp` from the extension's own copy, beside any other Python language server. */

import * as vscode from "vscode";
import { LanguageClient, RevealOutputChannelOn } from "vscode-languageclient/node";

import { DEBUG_TYPE, ResolvedLaunch } from "./configuration";
import { chooseInterpreter } from "./interpreter";

const SETTING = "tf-dap.languageServer";

export class LanguageServer {
  private readonly log = vscode.window.createOutputChannel("TensorFlow Debug");
  private readonly listeners: vscode.Disposable[];
  private client?: LanguageClient;
  private pending = Promise.resolve();

  constructor(private readonly server: string) {
    this.listeners = [
      vscode.workspace.onDidChangeConfiguration((change) => {
        if (change.affectsConfiguration(SETTING)) {
          this.adjust();
        }
      }),
      // If no Python was found at first, the one that a launch names will do.
      vscode.debug.onDidStartDebugSession((session) => {
        if (session.type === DEBUG_TYPE) {
          this.adjust((session.configuration as ResolvedLaunch).python);
        }
      }),
    ];
    this.adjust();
  }

  async stop(): Promise<void> {
    vscode.Disposable.from(...this.listeners).dispose();
    await this.pending;
    await this.client?.stop();
    this.log.dispose();
  }

  private adjust(python?: string[]): void {
    this.pending = this.pending
      .then(async () => {
        if (vscode.workspace.getConfiguration().get(SETTING)) {
          this.client ??= await this.start(python);
        } else {
          await this.client?.stop();
          this.client = undefined;
        }
      })
      .catch((error: unknown) => {
        // No dialog: this runs for every Python file, with TensorFlow in it or not.
        this.log.appendLine(`The language server did not start. ${String(error)}`);
      });
  }

  private async start(python?: string[]): Promise<LanguageClient> {
    const [command, ...options] = await chooseInterpreter(python, vscode.workspace.workspaceFolders?.[0], this.server);
    const client = new LanguageClient(
      "tf-dap",
      "TensorFlow Debug",
      // -I keeps PYTHONPATH, and with it the user's code, out of the server.
      { command, args: [...options, "-I", this.server, "lsp"] },
      {
        documentSelector: [
          { scheme: "file", language: "python" },
          { scheme: "untitled", language: "python" },
        ],
        outputChannel: this.log,
        revealOutputChannelOn: RevealOutputChannelOn.Never,
        middleware: {
          provideInlineValues: (document, range, context, token, next) =>
            vscode.debug.activeDebugSession?.type === DEBUG_TYPE ? next(document, range, context, token) : [],
        },
      },
    );
    await client.start();
    return client;
  }
}

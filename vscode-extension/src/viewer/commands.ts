/** The View Tensor and Track Tensor commands, and the panels that they open. */

import * as vscode from "vscode";

import { Follower } from "./follower";
import { Panel } from "./panel";
import { Readings } from "./readings";
import { DebugEvent, SESSION_TYPES } from "./sessions";
import { Tracks } from "./tracks";

/** What the Variables and Watch panes pass to a menu command. */
interface PaneRow {
  variable?: { evaluateName?: string; name?: string };
}

const DOTTED_NAME = /[\p{L}_][\p{L}\p{N}_]*(\.[\p{L}_][\p{L}\p{N}_]*)*/u;
const ASSIGNS = /^[\p{L}\p{N}_.,\s]*(:[^=]+|[-+*/@])?=(?!=)/u;
const STRING_OR_COMMENT = /("""|'''|"|')(?:\\.|[^\\])*?\1|#[^\n]*/gs;

export function registerViewer({ extensionUri, workspaceState }: vscode.ExtensionContext): vscode.Disposable[] {
  const panels = new Set<Panel>();
  const panelsOf = (expression: string) => [...panels].filter(({ follower }) => follower.expression === expression);
  const tracks = new Tracks(workspaceState);
  const readings = new Readings(
    tracks,
    ({ expression }) => {
      for (const panel of panelsOf(expression)) {
        panel.updatePlots();
      }
    },
    ({ expression, uri }, session) => {
      // A track outlasts its tab, and a reload of the window. That of another file must not cover what is being read.
      const hasTab = panelsOf(expression).some(({ follower }) => follower.takeUp(session) || session.parentSession);
      if (!hasTab && isInSight(uri)) {
        show(session, expression, true).showPlots();
      }
    },
  );

  function show(session: vscode.DebugSession | undefined, expression: string, preserveFocus: boolean): Panel {
    const open = panelsOf(expression).find(({ follower }) => !session || follower.takeUp(session));
    open?.reveal(preserveFocus);
    const where = { viewColumn: [...panels].at(-1)?.column ?? vscode.ViewColumn.Beside, preserveFocus };
    const panel: Panel =
      open ??
      new Panel(extensionUri, new Follower(session, expression), tracks, readings, where, () => panels.delete(panel));
    panels.add(panel);
    return panel;
  }

  async function view(row?: PaneRow): Promise<void> {
    const frame = vscode.debug.activeStackItem;
    if (!(frame instanceof vscode.DebugStackFrame) || !SESSION_TYPES.includes(frame.session.type)) {
      void vscode.window.showInformationMessage("View Tensor needs a Python debug session that has stopped.");
      return;
    }
    const expression = row?.variable?.evaluateName ?? row?.variable?.name ?? (await askOrRead(row !== undefined));
    if (expression) {
      const panel = show(frame.session, expression, false);
      panel.showValues();
      await panel.follower.openIn(frame.threadId, frame.frameId);
    }
  }

  async function track(): Promise<void> {
    const editor = vscode.window.activeTextEditor;
    if (editor?.document.languageId !== "python") {
      void vscode.window.showInformationMessage("Track Tensor needs the cursor on a line of Python.");
      return;
    }
    const expression = await askOrRead(true);
    if (expression) {
      const { document, selection } = editor;
      const rest = document.lineAt(selection.end.line).text.slice(selection.end.character);
      const before = document.getText(new vscode.Range(new vscode.Position(0, 0), selection.start));
      const isAssigned = ASSIGNS.test(rest) && !isInsideBrackets(before);
      const [active, frame] = [vscode.debug.activeDebugSession, vscode.debug.activeStackItem];
      const session = active && SESSION_TYPES.includes(active.type) ? active : undefined;
      // The editor keeps the focus, so that F5 runs its file.
      const panel = show(session, expression, true);
      tracks.add(expression, document, selection.start.line + 1, isAssigned);
      panel.showPlots();
      if (frame instanceof vscode.DebugStackFrame && frame.session.id === session?.id) {
        await panel.follower.openIn(frame.threadId);
      }
    }
  }

  function tell(session: vscode.DebugSession, event: DebugEvent): void {
    readings.hear(session, event);
    for (const panel of panels) {
      panel.follower.hear(session, event);
    }
  }

  return [
    vscode.Disposable.from(tracks),
    tracks.onChange(() => {
      for (const panel of panels) {
        panel.updatePlots();
      }
    }),
    vscode.commands.registerCommand("tf-dap.viewTensor", view),
    vscode.commands.registerCommand("tf-dap.trackTensor", track),
    ...SESSION_TYPES.map((type) =>
      vscode.debug.registerDebugAdapterTrackerFactory(type, {
        createDebugAdapterTracker: (session) => eventTracker(tell.bind(undefined, session)),
      }),
    ),
    vscode.debug.onDidTerminateDebugSession((session) => {
      tell(session, { event: "terminated" });
    }),
  ];
}

function isInSight(uri: string): boolean {
  return vscode.window.visibleTextEditors.some(({ document }) => document.uri.toString() === uri);
}

function eventTracker(tell: (event: DebugEvent) => void): vscode.DebugAdapterTracker {
  const edits = new Set<number | undefined>();
  return {
    onWillReceiveMessage(request: { seq: number; command?: string; arguments?: { context?: string } }) {
      if (["setVariable", "setExpression"].includes(request.command ?? "") || request.arguments?.context === "repl") {
        edits.add(request.seq);
      }
    },
    onDidSendMessage(message: DebugEvent & { request_seq?: number }) {
      if (edits.delete(message.request_seq)) {
        tell({ event: "edited" });
      } else if (message.event) {
        tell(message);
      }
    },
  };
}

/** From the editor's menu, take what is under the cursor. From the palette, offer it. */
async function askOrRead(trustCursor: boolean): Promise<string | undefined> {
  const value = underCursor();
  if (trustCursor && value) {
    return value;
  }
  return (await vscode.window.showInputBox({ prompt: "A Python expression that gives a tensor", value }))?.trim();
}

/** There, as in `f(h, axis=1)`, an `=` assigns nothing. */
function isInsideBrackets(before: string): boolean {
  const code = before.replace(STRING_OR_COMMENT, "");
  return code.split(/[([{]/).length > code.split(/[)\]}]/).length;
}

function underCursor(): string | undefined {
  const editor = vscode.window.activeTextEditor;
  if (!editor?.selection.isEmpty) {
    return editor?.document.getText(editor.selection).trim();
  }
  // On `h` in `self.h.shape`, it is `self.h`.
  const { document, selection } = editor;
  const dotted = document.getWordRangeAtPosition(selection.active, DOTTED_NAME);
  const word = document.getWordRangeAtPosition(selection.active);
  return dotted && word && document.getText(new vscode.Range(dotted.start, word.end));
}
